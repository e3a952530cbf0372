install_data('moectl.bash', rename: 'moectl', install_dir: get_option('datadir') / 'bash-completion/completions',
  install_tag: 'completion')
install_data('moed.bash', rename: 'moed', install_dir: get_option('datadir') / 'bash-completion/completions',
  install_tag: 'completion')

# The options in the manual pages are those that the programs print.
help2man = find_program('help2man', required: get_option('man'))
man_pages = []
if help2man.found()
  foreach page : [[moed, 'moed', '8', '--help'], [moectl, 'moectl', '1', '--help-all']]
    man_pages += custom_target(
      input: page[1] + '.h2m',
      output: page[1] + '.' + page[2],
      command: [
        help2man, '--no-info', '--section', page[2], '--help-option=' + page[3], '--include', '@INPUT@',
        '--output', '@OUTPUT@', page[0],
      ],
      install: true,
      install_dir: get_option('mandir') / 'man' + page[2],
      install_tag: 'man',
    )
  endforeach
endif
