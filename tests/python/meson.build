python = get_option('torch_python')
runner = find_program('env') # since the Python may still be being installed
python_env = {
  'MOED_BUILD': meson.project_build_root(),
  'PYTHONPATH': meson.project_source_root() / 'client/python/src',
  'PYTHONDONTWRITEBYTECODE': '1',
}
python_needs = [libmoe, libmoe_cpu, libmoe_cuda, moectl, moed]
pytest = [python, '-m', 'pytest', '-q', '-p', 'no:cacheprovider']

foreach name : [
  'abi', 'adapters', 'client', 'derivatives', 'direct', 'families', 'hook', 'identity', 'lifetime', 'package',
  'policies', 'torch', 'transformers', 'uploads',
]
  test('python ' + name, runner, args: pytest + files('test_@0@.py'.format(name)),
    env: python_env, depends: python_needs, suite: name == 'package' ? ['python', 'slow'] : 'python', timeout: 900)
endforeach
if have_cuda
  foreach name : ['cuda', 'graphs']
    test('python ' + name, runner, args: pytest + files('test_@0@.py'.format(name)),
      env: python_env + gpusim_env, depends: python_needs + gpusim_libs, suite: 'python', timeout: 900)
  endforeach
endif

test('python grouped_mm', runner, args: [python, files('bench_grouped_mm.py'), '--device', 'cpu', '--tiny'],
  env: python_env, depends: python_needs, suite: ['python', 'slow'], timeout: 300)

benchmark('python', runner, args: [python, files('bench_call.py')], env: python_env, depends: python_needs)
