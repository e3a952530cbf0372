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
