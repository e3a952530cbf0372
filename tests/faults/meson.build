# AddressSanitizer allocates while it starts, so the replacement of malloc() must not need it.
inject = static_library('inject', 'inject.c',
  c_args: ['-fno-sanitize=all', '-fno-builtin', '-DUNDER_ASAN=@0@'.format(get_option('b_sanitize').contains('address').to_int())],
  dependencies: common_dep,
)
moed_faulty = executable('moed', moed_main,
  link_whole: inject,
  link_args: ['-Wl,--wrap=mmap64,--wrap=munmap,--wrap=memfd_create'],
  export_dynamic: true,
  dependencies: [daemon_dep, dl_dep],
)
fault_tests = executable('fault_tests', 'fault_tests.c', dependencies: harness_dep)

faults_env = test_env + {'MOED': moed_faulty.full_path()}
cases = meson.project_source_root() / 'tests/conformance/cases'
test('faults', fault_tests, args: ['cpu', cases], env: faults_env, depends: [libmoe_cpu, moed_faulty, moectl],
     suite: 'cpu', timeout: 900)
if have_cuda
  test('faults', fault_tests, args: ['cuda', cases], env: faults_env + gpusim_env,
       depends: [moed_faulty, moectl, gpusim_libs], suite: ['cuda', 'slow'], timeout: 900)
endif
