install_data('dashboard.json', 'prometheus.yml', 'rules.yml',
  install_dir: get_option('datadir') / 'moed/monitoring', install_tag: 'monitoring')
