# moectl exec looks for this folder beside libmoe, in a build folder too.
configure_file(input: 'sitecustomize.py', output: 'sitecustomize.py', copy: true,
  install_dir: get_option('libdir') / 'moed-startup',
  install_tag: 'runtime',
)
