conformance_dir_arg = '-DCONFORMANCE_DIR="@0@"'.format(meson.project_source_root() / 'tests/conformance')

scratch_dep = declare_dependency(
  link_with: static_library('scratch', 'scratch.c', dependencies: [check_dep, common_dep]),
)

test_checkpoint = executable('test_checkpoint',
  'fixture.c',
  'main.c',
  'test_columns.c',
  'test_config.c',
  'test_damage.c',
  'test_fingerprint.c',
  'test_identity.c',
  'test_safetensors.c',
  'test_synth.c',
  'test_weights.c',
  c_args: conformance_dir_arg,
  dependencies: [check_dep, checkpoint_dep, cpu_backend_dep, reference_dep, scratch_dep],
)

test('checkpoint', test_checkpoint, env: test_env, depends: moectl, suite: 'cpu', timeout: 600)

exported_env = test_env + {
  'OPENBLAS_NUM_THREADS': '1',
  'PYTHONPATH': ':'.join([meson.project_source_root() / 'tests/conformance', meson.project_source_root() / 'tests/gguf']),
}
exported_pytest = ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider']

test('exporters', find_program('python3'), args: exported_pytest + files('test_folders.py', 'test_formats.py', 'test_makers.py'),
  env: exported_env + {'DEVICE': 'cpu'}, depends: [moed, moectl], suite: 'cpu', timeout: 600)
test('hub', find_program('python3'), args: exported_pytest + files('test_hub.py'), env: exported_env, depends: moectl,
  suite: 'cpu', timeout: 120)
if have_cuda
  test('exporters', find_program('python3'), args: exported_pytest + files('test_formats.py', 'test_makers.py'),
    env: exported_env + gpusim_env + {'DEVICE': 'cuda'}, depends: [moed, moectl, gpusim_libs],
    suite: ['cuda', 'slowest'], timeout: 900)
endif
