fuzz_lib = static_library('fuzz', 'fuzz.c', 'layers.c', dependencies: daemon_dep)

# Every build compiles the targets, so that they are linted and cannot rot.
foreach name : ['adapter', 'config', 'gguf', 'mailbox', 'request', 'safetensors', 'upload']
  target = static_library(name, name + '_fuzz.c', name in ['adapter', 'config', 'upload'] ? 'json_mutator.c' : [],
    name in ['mailbox', 'request', 'upload'] ? 'served.c' : [],
    dependencies: daemon_dep,
  )
  if get_option('fuzz')
    fuzzer = executable(name + '_fuzz',
      link_whole: target, link_with: fuzz_lib, link_args: '-fsanitize=fuzzer', dependencies: daemon_dep,
    )
    runs = name in ['mailbox', 'upload'] ? '-runs=2000' : '-runs=10000' # Their inputs set up two clients.
    test('fuzz ' + name, find_program('python3'), args: ['-B', files('run.py'), fuzzer, '-seed=1', runs],
         suite: 'fuzz', timeout: 300)
  endif
endforeach
