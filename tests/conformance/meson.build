# Meson lists the cases when it configures, so run `meson setup --reconfigure` after adding one.
case_dirs = run_command('find', meson.current_source_dir() / 'cases',
  '-mindepth', '1', '-maxdepth', '1', check: true).stdout().strip().split('\n')

conform = executable('conform', 'conform.c', dependencies: [checkpoint_dep, support_dep])

test('conformance', conform, args: case_dirs, env: test_env, depends: moed, suite: 'cpu', timeout: 300)

if have_cuda
  foreach buffers : ['host', 'cuda-ipc', 'cuda-vmm']
    test('conformance-' + buffers, conform,
      args: ['--device', 'cuda', '--buffers', buffers] + case_dirs,
      env: test_env + gpusim_env,
      depends: [moed, gpusim_libs],
      suite: buffers == 'cuda-ipc' ? 'cuda' : ['cuda', 'slowest'],
      timeout: 900,
    )
  endforeach
  test('conformance-staged', conform,
    args: ['--device', 'cuda', '--place', 'rest=cpu', '--buffers', 'cuda-vmm'] + case_dirs,
    env: test_env + gpusim_env,
    depends: [moed, gpusim_libs],
    suite: 'cuda',
    timeout: 300,
  )
  if have_hopper
    test('conformance-fused', conform,
      args: ['--device', 'cuda', '--tactic', 'fused'] + case_dirs,
      env: test_env + gpusim_env + {'GPUSIM_HOPPER': '1'},
      depends: [moed, gpusim_libs],
      suite: ['cuda', 'slowest'],
      timeout: 900,
    )
  endif
endif

test('conformance-checker',
  executable('test_conform', 'test_conform.c',
    c_args: conformance_dir_arg,
    dependencies: [check_dep, checkpoint_dep, scratch_dep],
  ),
  env: test_env + {'CONFORM': conform.full_path()},
  depends: [conform, moed],
  suite: 'cpu',
  timeout: 300,
)

test('conformance-moectl', find_program('python3'),
  args: ['-B', files('check.py')],
  env: test_env,
  depends: [moed, moectl],
  suite: ['cpu', 'slowest'],
  timeout: 600,
)

test('conformance-cases', find_program('python3'),
  args: ['-B', files('verify.py'), meson.current_source_dir() / 'cases', '--mistakes'],
  env: {'OPENBLAS_NUM_THREADS': '1'},
  suite: ['cpu', 'slowest'],
  timeout: 600,
)
