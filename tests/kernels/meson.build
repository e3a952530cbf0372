reference_dep = declare_dependency(
  link_with: static_library('reference',
    'random_layer.c', 'random_matrices.c', 'reference.c', 'reference_math.c', 'reference_route.c',
    dependencies: common_dep,
  ),
  dependencies: common_dep,
)

test('layer check', executable('check_test', 'check_test.c', dependencies: [check_dep, kernels_dep, reference_dep]),
  suite: 'cpu')

executable('rounding_error', 'rounding_error.c', dependencies: reference_dep)

backend_tests_needs = [check_dep, cpu_backend_dep, cuda_backend_dep, reference_dep]
backend_tests_dep = declare_dependency(
  link_with: static_library('backend_tests',
    'compare.c', 'fixture.c', 'probe.c',
    'accuracy_tests.c', 'adapter_tests.c', 'feature_tests.c', 'fp8_tests.c', 'full_batch_tests.c', 'gguf_tests.c',
    'health_tests.c',
    'interface_tests.c', 'invariance_tests.c', 'limit_tests.c', 'quantized_tests.c', 'rounding_tests.c',
    'cpu_exact_tests.c', 'cpu_tests.c', 'cpu_tile_tests.c',
    dependencies: backend_tests_needs,
  ),
  dependencies: backend_tests_needs,
)
backend_suite = executable('backend_suite', 'backend_suite.c', dependencies: backend_tests_dep)
test('memory', executable('memory_test', 'memory_test.c', dependencies: backend_tests_dep), suite: 'cpu', timeout: 300)

# A family that this processor cannot run is reported as skipped. One with a dash in its name differs from its base only
# in the kernels that the tile tests run.
foreach name : cpu_family_flags.keys() + (host_machine.cpu_family() == 'x86_64' ? ['avx512-bf16'] : [])
  test('backend ' + name, backend_suite, args: name, env: name.contains('-') ? {'CK_RUN_CASE': 'tiles'} : {},
    suite: name == 'portable' ? ['cpu', 'slowest'] : 'cpu', timeout: 600)
endforeach
test('an empty selection fails', backend_suite, args: 'best', env: {'CK_RUN_CASE': 'none'}, should_fail: true, suite: 'cpu')
test('backend large', backend_suite, args: ['best', '--large'], suite: ['cpu', 'slowest'], timeout: 600)
