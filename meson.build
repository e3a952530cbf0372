project('moed', 'c',
  version: '0.2.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu11', 'cpp_std=gnu++17', 'buildtype=debugoptimized', 'warning_level=2'],
)

cc = meson.get_compiler('c')
root_inc = include_directories('.')

# Contraction is off so that the source, not the optimiser, decides where results are rounded.
add_project_arguments(
  '-D_GNU_SOURCE', '-DMOED_VERSION="@0@"'.format(meson.project_version()), '-ffp-contract=off',
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla', '-Wformat=2', '-Wundef',
  '-Wno-missing-field-initializers', '-Wno-unused-parameter',
  language: 'c',
)

if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

m_dep = cc.find_library('m')
dl_dep = cc.find_library('dl', required: false)
threads_dep = dependency('threads')

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
have_cuda = nvcc.found()
add_project_arguments('-DHAVE_CUDA=@0@'.format(have_cuda.to_int()), language: 'c')
if have_cuda
  nvcc_path = run_command('realpath', nvcc.full_path(), check: true).stdout().strip()
  cuda_root = import('fs').parent(import('fs').parent(nvcc_path))
  cuda_headers_dep = declare_dependency(
    compile_args: cuda_root == '/usr' ? [] : ['-isystem', cuda_root / 'include'],
  )
endif

subdir('common')
subdir('kernels')
subdir('proto')
subdir('checkpoint')
subdir('daemon')
subdir('client')
subdir('systemd')
subdir('monitoring')
subdir('packaging')
check_dep = dependency('check', required: get_option('tests'))
if check_dep.found()
  subdir('tests')
endif
if check_dep.found() or get_option('fuzz')
  subdir('tests/fuzz')
endif

summary('Back ends', have_cuda ? 'CPU and CUDA' : 'CPU only')
summary('Back end for llama.cpp', get_option('llama_cpp') != '')
summary('MPI', mpi_dep.found())
