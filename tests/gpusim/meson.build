add_languages('cpp', native: false)
cxx = meson.get_compiler('cpp')

gpusim_cpp_args = ['-fno-strict-aliasing', '-fno-stack-protector']

# AddressSanitizer cannot share an object with the hooks below, which check more than it could: it does not know device
# allocations. The emulator is always optimised, since every CUDA test waits for it.
gpusim_emulator = static_library(
  'gpusim_emulator',
  files(
    'emulator/address_space.cpp', 'emulator/barriers.cpp', 'emulator/block.cpp', 'emulator/fiber.cpp',
    'emulator/memory.cpp', 'emulator/order.cpp', 'emulator/race.cpp', 'emulator/warp.cpp', 'emulator/wgmma.cpp',
  ),
  cpp_args: [gpusim_cpp_args, '-fno-sanitize=all', '-O3', '-fopenmp-simd', '-ffp-contract=fast'],
  include_directories: root_inc,
  dependencies: [cuda_headers_dep, dl_dep],
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# Meson gives .cu files to nvcc alone, so each is compiled through a C++ file that includes it. The sanitizer flags make
# the compiler report every load and store to emulator/memory.cpp.
gpusim_wrap = generator(
  find_program('wrap_kernels.py'),
  output: '@BASENAME@.cu.cpp',
  depfile: '@BASENAME@.cu.d',
  arguments: [
    '@INPUT@', '@OUTPUT@', '@DEPFILE@', cxx.cmd_array(), '-std=gnu++17', '-I' + meson.current_source_dir() / 'include',
    '-I' + meson.project_source_root(), '-I' + cuda_root / 'include',
  ],
)
gpusim_kernel_options = {
  'cpp_args': [
    gpusim_cpp_args, '-O2', '-g1', '-fno-sanitize=address', '-fsanitize=thread,alignment', '-fno-exceptions',
    '-ffp-contract=off', '-U_FORTIFY_SOURCE', '-Wno-unknown-pragmas',
  ],
  'include_directories': [include_directories('include'), root_inc],
  'dependencies': cuda_headers_dep,
  'gnu_symbol_visibility': 'hidden',
  'pic': true,
}

gpusim_kernels = static_library(
  'gpusim_kernels',
  gpusim_wrap.process(get_variable('cuda_kernel_sources', []), files('../bundle/ceilings.cu', '../bundle/probe.cu')),
  kwargs: gpusim_kernel_options,
)

gpusim_driver = shared_library(
  'cuda',
  files(
    'driver/context.cpp', 'driver/entry.cpp', 'driver/errors.cpp', 'driver/event.cpp', 'driver/graph.cpp',
    'driver/host_function.cpp', 'driver/memory.cpp', 'driver/memory_ops.cpp', 'driver/module.cpp', 'driver/regions.cpp',
    'driver/share.cpp', 'driver/stream.cpp', 'driver/vmm.cpp',
  ),
  soversion: '1',
  include_directories: root_inc,
  dependencies: [cuda_headers_dep, threads_dep, dl_dep],
  cpp_args: '-fno-sanitize=thread', # whose hooks are the emulator's here
  link_whole: gpusim_kernels,
  link_with: gpusim_emulator,
  link_args: '-Wl,-z,nodelete',
  # Optimising this under the sanitizers takes far longer than it saves.
  override_options: get_option('b_sanitize') == 'none' ? [] : ['optimization=0'],
  gnu_symbol_visibility: 'hidden',
)

gpusim_libs = [gpusim_driver]
gpusim_env = {'LD_LIBRARY_PATH': meson.current_build_dir()}
