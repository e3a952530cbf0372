probe_fatbin = custom_target(input: 'probe.cu', output: 'probe.fatbin', depfile: 'probe.d', command: fatbin_command)
probe_image = custom_target(
  input: probe_fatbin, output: 'probe_fatbin.c', capture: true, command: [embed_command, 'probe_fatbin', '@INPUT@'],
)
probe_dep = declare_dependency(
  link_with: static_library('probe', 'probe_launch.c', probe_image, dependencies: cuda_driver_dep),
  dependencies: cuda_driver_dep,
)
gpu_test_dep = declare_dependency(
  link_with: static_library('gpu_test', 'gpu_test.c', dependencies: [probe_dep, check_dep]),
  dependencies: [probe_dep, check_dep],
)

contract = executable('contract', 'contract.c', 'contract_graphs.c', dependencies: gpu_test_dep)
foreach part : ['one-process', 'two-processes']
  test('driver contract, ' + part, contract, args: part, kwargs: on_stand_in)
endforeach

ceilings_command = [nvcc_command]
foreach gencode : gencodes
  ceilings_command += gencode.endswith('sm_90') ? '-gencode=arch=compute_90a,code=sm_90a' : gencode
endforeach
ceilings_image = custom_target(
  input: custom_target(input: 'ceilings.cu', output: 'ceilings.fatbin', depfile: 'ceilings.d', command: ceilings_command),
  output: 'ceilings_fatbin.c', capture: true, command: [embed_command, 'ceilings_fatbin', '@INPUT@'],
)

trip_needs = [checkpoint_dep, cuda_backend_dep, probe_dep, reference_dep, support_dep]
trip_dep = declare_dependency(
  link_with: static_library('trip', 'trip.c', dependencies: trip_needs),
  dependencies: trip_needs,
)

bundle_programs = [
  backend_suite, conform, contract, moectl, moed,
  executable('crowd', 'crowd.c', 'decode_step.c', dependencies: [trip_dep, threads_dep]),
  executable('gpu_info', 'gpu_info.c', dependencies: probe_dep),
  executable('layer_times', 'balanced_layer.c', 'layer_times.c', 'stopwatch.c', ceilings_image,
    dependencies: [cuda_backend_dep, reference_dep],
  ),
  executable('limit', 'limit.c'),
  executable('round_trip', 'round_trip.c', dependencies: trip_dep),
  executable('smoke', 'smoke.c', dependencies: cuda_backend_dep),
]

# scripts/gpu-bundle builds this target, and packs the programs that it names.
bundle_list = custom_target(
  output: 'programs.txt',
  capture: true,
  command: ['realpath', '--relative-to', meson.project_build_root(), bundle_programs],
  depends: libmoe_cuda,
  build_by_default: true,
)

test(
  'gpu bundle', find_program('test_bundle.sh'), args: meson.project_build_root(),
  env: gpusim_env, depends: [bundle_list, gpusim_libs], suite: ['cuda', 'slowest'], timeout: 1500,
)
