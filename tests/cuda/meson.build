on_stand_in = {'suite': 'cuda', 'env': gpusim_env, 'depends': gpusim_libs, 'timeout': 900}

cuda_tests = executable('cuda_tests',
  'buffer_tests.c', 'cuda_tests.c', 'fault_tests.c', 'pack_tests.c', 'plan_tests.c', 'report_tests.c',
  'scratch_tests.c',
  'tactic_tests.c', 'tile_tests.c', 'twin_tests.c',
  dependencies: [check_dep, cuda_backend_dep, reference_dep],
)
test('cuda back end', cuda_tests, kwargs: on_stand_in)

# These run in one process, as they do in the GPU bundle.
suite_env = gpusim_env + {'CK_FORK': 'no'}
test('backend mma-sync', backend_suite, args: 'mma-sync',
     kwargs: on_stand_in + {'env': suite_env, 'suite': ['cuda', 'slowest'], 'priority': 1})

list_kernels = executable('list_kernels', 'list_kernels.c', dependencies: cuda_backend_dep)
check_machine_code = find_program('check_machine_code.py')
test('machine code', check_machine_code, args: [list_kernels, cuda_fatbin, gpu_archs], suite: 'cuda', timeout: 300)

if have_hopper
  test('machine code for wgmma', check_machine_code, args: [list_kernels, hopper_fatbin, '90a'], suite: 'cuda', timeout: 300)
  # This tactic chains its launches, and falls back on wgmma wherever it cannot fuse.
  test('backend fused', backend_suite, args: 'fused',
       kwargs: on_stand_in + {'env': suite_env + {'GPUSIM_HOPPER': '1'}, 'suite': ['cuda', 'slowest'], 'priority': 1})
else
  test('Hopper kernels', skip, args: '90 is not among the gpu_archs', suite: 'cuda')
endif
