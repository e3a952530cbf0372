common_dep = declare_dependency(
  link_with: static_library('common',
    'dtype.c', 'error.c', 'hash.c', 'log.c', 'machine.c', 'nvidia.c', 'source.c', 'text.c', 'thread.c', 'transpose.c',
    # These let the loops of dtype.c inline their conversions, and become vector code.
    c_args: ['-ftree-vectorize', '-fno-semantic-interposition', '-fno-trapping-math'],
    include_directories: root_inc,
  ),
  include_directories: root_inc,
  dependencies: [m_dep, threads_dep],
)

if have_cuda
  cuda_driver_dep = declare_dependency(
    link_with: static_library('cuda_driver', 'cuda_driver.c', dependencies: [common_dep, cuda_headers_dep]),
    dependencies: [common_dep, cuda_headers_dep, dl_dep],
  )
endif
