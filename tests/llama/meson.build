llama_bin = meson.project_source_root() / fs.expanduser(get_option('llama_bin'))

# A build folder has the libraries beside the programs, and an installation has them in lib/.
ggml_base_dep = cc.find_library('ggml-base', dirs: [llama_bin, llama_bin / '../lib'])
block_test = executable('block_test', 'block_test.c',
  dependencies: [check_dep, ggml_moed_dep, ggml_base_dep],
  link_args: '-Wl,--allow-shlib-undefined',
)
test('llama blocks', block_test, suite: 'llama')

stand_in_gpu = shared_module('stand_in_gpu', 'stand_in_gpu.c', dependencies: ggml_moed_needs)

llama_env = test_env + {
  'BUILD': meson.project_build_root(),
  'LLAMA_BIN': llama_bin,
  'LLAMA_SOURCE': ggml_source / '..',
  'STAND_IN_GPU': stand_in_gpu.full_path(),
  'PYTHONPATH': '@0@/tests/docs:@0@/tests/e2e:@0@/tests/python'.format(meson.project_source_root()),
}
llama_needs = [ggml_moed, libmoe_cpu, moectl, moed]

benchmark('llama', find_program('python3'), args: ['-B', files('bench.py')],
  env: llama_env, depends: llama_needs, timeout: 0,
)

# The converter needs torch, which may still be being installed.
if get_option('torch_python') != ''
  test('llama', find_program('env'),
    args: [get_option('torch_python'), '-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', meson.current_source_dir()],
    env: llama_env, depends: [llama_needs, mpi_module, stand_in_gpu], suite: ['llama', 'slow'], timeout: 900,
  )
  benchmark('llama granite', find_program('env'), args: [get_option('torch_python'), '-B', '-u', files('granite.py')],
    env: llama_env, depends: llama_needs, timeout: 0,
  )
else
  test('llama', skip, args: '-Dtorch_python names no Python', suite: 'llama')
endif
