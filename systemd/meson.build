# Under /usr, the distribution says where units go: Debian 12 wants /lib, and its successors /usr/lib.
unit_folder = 'lib/systemd/system'
systemd_dep = dependency('systemd', method: 'pkg-config', required: false)
if get_option('prefix') == '/usr' and systemd_dep.found()
  unit_folder = systemd_dep.get_variable(pkgconfig: 'systemdsystemunitdir')
endif

# Each unit is made twice: for one daemon, and as a template for one daemon per GPU.
variants = {
  '': {'instance': '', 'on_gpu': '', 'folder': '', 'config': 'moed', 'flags': ''},
  '@': {'instance': '@%i', 'on_gpu': ' on GPU %i', 'folder': '/cuda%i', 'config': 'cuda%i', 'flags': ' --device cuda:%i'},
}

foreach mark, words : variants
  foreach unit : [['moed', '.service'], ['moed', '.socket'], ['moed-admin', '.socket']]
    configure_file(
      input: unit[0] + unit[1] + '.in',
      output: unit[0] + mark + unit[1],
      configuration: words + {'bindir': get_option('prefix') / get_option('bindir')},
      install_dir: unit_folder,
      install_tag: 'service',
    )
  endforeach
endforeach

install_data('moed.sysusers', rename: 'moed.conf', install_dir: 'lib/sysusers.d', install_tag: 'service')

# Not in /etc, where installing again would overwrite the operator's.
install_data('moed.conf', install_dir: get_option('datadir') / 'moed', install_tag: 'service')
