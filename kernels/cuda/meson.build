cuda_kernel_sources = files('gemm.cu', 'route.cu', 'rows.cu', 'shrink.cu', 'transform.cu')

# The planner is plain host code, which moectl uses too.
cuda_plan_needs = [kernels_dep, have_cuda ? cuda_driver_dep : []]
cuda_plan_dep = declare_dependency(
  link_with: static_library('cuda_plan', 'pack.c', 'plan.c', 'scratch.c', have_cuda ? 'properties.c' : [],
    dependencies: cuda_plan_needs,
  ),
  dependencies: cuda_plan_needs,
)

if have_cuda
  gpu_archs = get_option('gpu_archs')
  assert(gpu_archs.length() > 0, 'gpu_archs must name at least one compute capability')

  # As on the host, only the source decides where results are rounded: all tile sizes must give the same bits.
  nvcc_args = ['-std=c++17', '--fmad=false', '--threads', '0', '-Xptxas', '-warn-spills', '-Xfatbin', '-compress-all']
  nvcc_args += ['-I', meson.project_source_root(), '-I', meson.current_source_dir()]
  if get_option('werror')
    nvcc_args += ['-Werror', 'all-warnings']
  endif
  gencodes = ['-gencode=arch=compute_@0@,code=compute_@0@'.format(gpu_archs[0])]
  foreach arch : gpu_archs
    gencodes += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
  endforeach

  nvcc_command = [nvcc, nvcc_args, '-fatbin', '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@']
  fatbin_command = [nvcc_command, gencodes]
  # Words of 64 bits give an image the alignment that the driver needs. The array's name follows.
  embed_command = [find_program(cuda_root / 'bin' / 'bin2c', 'bin2c'), '--const', '--type', 'longlong', '--name']

  cuda_fatbin = custom_target(input: 'module.cu', output: 'module.fatbin', depfile: 'module.d', command: fatbin_command)
  cuda_module_image = custom_target(
    input: cuda_fatbin, output: 'module_image.c', capture: true, command: [embed_command, 'cuda_module_image', '@INPUT@'],
  )

  cuda_backend_sources = [
    'backend.c', 'batch.c', 'context.c', 'description.c',
    'device.c', 'gpu.c', 'guards.c', 'layer.c', 'mlp.c', 'probe.c', 'projection.c',
    'self_check.c', 'stages.c', 'trials.c', 'upload.c', 'weights.c', cuda_module_image,
  ]

  # Only a client that runs layers itself needs these.
  cuda_kernel_sources += files('report.cu')
  report_fatbin = custom_target(input: 'report.cu', output: 'report.fatbin', depfile: 'report.d', command: fatbin_command)
  cuda_backend_sources += ['launcher.c', 'reporter.c', custom_target(
    input: report_fatbin, output: 'report_image.c', capture: true, command: [embed_command, 'cuda_report_image', '@INPUT@'],
  )]

  have_hopper = '90' in gpu_archs
  if have_hopper
    cuda_kernel_sources += files('hopper.cu')
    hopper_fatbin = custom_target(input: 'hopper.cu', output: 'hopper.fatbin', depfile: 'hopper.d',
      command: [nvcc_command, '-gencode=arch=compute_90a,code=sm_90a'],
    )
    cuda_backend_sources += custom_target(
      input: hopper_fatbin, output: 'hopper_image.c', capture: true, command: [embed_command, 'cuda_hopper_image', '@INPUT@'],
    )
  endif
  hopper_dep = declare_dependency(compile_args: '-DHAVE_HOPPER=@0@'.format(have_hopper.to_int()))
  cuda_backend_needs = [hopper_dep, cpu_backend_dep, cuda_plan_dep]
else
  cuda_backend_sources = ['absent.c']
  cuda_backend_needs = [kernels_dep]
endif

cuda_backend_dep = declare_dependency(
  link_with: static_library('cuda_backend', cuda_backend_sources, dependencies: cuda_backend_needs),
  dependencies: cuda_backend_needs,
)
