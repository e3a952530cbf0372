fuzz_lib = static_library('fuzz', 'fuzz.c', 'layers.c', dependencies: daemon_dep)

# Every build compiles the targets, so that they are linted and cannot rot.
foreach name : ['adapter', 'config', 'gguf', 'request', 'safetensors']
  target = static_library(name, name + '_fuzz.c', name in ['adapter', 'config'] ? 'json_mutator.c' : [],
    dependencies: daemon_dep,
  )
  if get_option('fuzz')
    fuzzer = executable(name + '_fuzz',
      link_whole: target, link_with: fuzz_lib, link_args: '-fsanitize=fuzzer', dependencies: daemon_dep,
    )
    test('fuzz ' + name, find_program('python3'), args: ['-B', files('run.py'), fuzzer, '-seed=1', '-runs=10000'],
         suite: 'fuzz', timeout: 300)
  endif
endforeach
