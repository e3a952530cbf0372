gguf_paths = []
foreach folder : ['client/python/src', 'tests/conformance', 'tests/e2e', 'tests/llama']
  gguf_paths += meson.project_source_root() / folder
endforeach
gguf_env = test_env + {
  'BUILD': meson.project_build_root(),
  'OPENBLAS_NUM_THREADS': '1',
  'PYTHONPATH': ':'.join(gguf_paths),
}
gguf_python = find_program('python3')
gguf_pytest = ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider']

test('gguf', gguf_python, args: gguf_pytest + files('test_files.py', 'test_synth.py', 'test_types.py'),
  env: gguf_env + {'DEVICE': 'cpu'}, depends: [moed, moectl], suite: 'cpu', timeout: 600)
if have_cuda
  test('gguf', gguf_python, args: gguf_pytest + files('test_types.py') + ['-k', 'not router'],
    env: gguf_env + gpusim_env + {'DEVICE': 'cuda'}, depends: [moed, moectl, gpusim_libs], suite: ['cuda', 'slowest'],
    timeout: 900)
endif

if get_option('torch_python') != ''
  test('gguf architectures', gguf_python, args: gguf_pytest + files('test_architectures.py'),
    env: gguf_env + {'MOED_BUILD': meson.project_build_root(), 'TORCH_PYTHON': get_option('torch_python')},
    depends: [libmoe, moed, moectl], suite: 'python', timeout: 900)
  test('gguf families', find_program('env'), args: [get_option('torch_python')] + gguf_pytest + files('test_families.py'),
    env: {
      'MOED_BUILD': meson.project_build_root(),
      'PYTHONPATH': ':'.join(gguf_paths + [meson.project_source_root() / 'tests/python']),
    },
    depends: [libmoe, moed, moectl], suite: ['python', 'slow'], timeout: 900)
endif
