selftest_dep = declare_dependency(
  link_whole: static_library(
    'selftest_kernels', gpusim_wrap.process('fragments.cu', 'pipeline.cu', 'planted.cu', 'relay.cu'),
    kwargs: gpusim_kernel_options,
  ),
  link_with: gpusim_emulator,
  include_directories: root_inc,
  dependencies: [check_dep, cuda_headers_dep],
)

test(
  'gpusim emulator', executable('emulator_test', 'emulator_test.cpp', dependencies: selftest_dep),
  suite: 'cuda', timeout: 300,
)

test(
  'gpusim pipelines', executable('pipeline_test', 'pipeline_test.cpp', dependencies: selftest_dep),
  suite: 'cuda', timeout: 300,
)

test(
  'gpusim driver', executable('driver_test', 'driver_test.c', dependencies: gpu_test_dep),
  env: gpusim_env, depends: gpusim_libs, suite: 'cuda', timeout: 300,
)

cutlass = get_option('cutlass')
if cutlass == ''
  test('gpusim CuTe layouts', skip, args: '-Dcutlass does not name the include folder of CUTLASS', suite: 'cuda')
else
  assert(import('fs').is_file(cutlass / 'cute/tensor.hpp'), '-Dcutlass: there is no cute/tensor.hpp in ' + cutlass)
  test(
    'gpusim CuTe layouts',
    executable(
      'cute_layouts', 'cute_layouts.cpp',
      # CUDA 13 moved libcu++, which CuTe includes, into cccl/.
      cpp_args: ['-isystem', cutlass, '-isystem', cuda_root / 'include/cccl'],
      dependencies: [selftest_dep, cuda_backend_dep],
    ),
    suite: 'cuda', timeout: 300,
  )
endif
