numa_dep = dependency('numa')

common_dep = declare_dependency(
  link_with: static_library('common',
    'buffers.c', 'dtype.c', 'error.c', 'experts_digest.c', 'file.c', 'hash.c', 'log.c', 'machine.c', 'nvidia.c',
    'pool.c', 'source.c', 'text.c', 'thread.c', 'transpose.c',
    # These let the loops of dtype.c inline their conversions, and become vector code.
    c_args: ['-ftree-vectorize', '-fno-semantic-interposition', '-fno-trapping-math'],
    include_directories: root_inc,
    dependencies: numa_dep,
  ),
  include_directories: root_inc,
  dependencies: [m_dep, numa_dep, threads_dep],
)

# This is apart from the rest, since libmoe must not need json-c.
json_needs = [common_dep, dependency('json-c')]
json_dep = declare_dependency(
  link_with: static_library('json_files', 'json_file.c', 'json_reader.c', dependencies: json_needs),
  dependencies: json_needs,
)

if have_cuda
  cuda_driver_dep = declare_dependency(
    link_with: static_library('cuda_driver', 'cuda_driver.c', dependencies: [common_dep, cuda_headers_dep]),
    dependencies: [common_dep, cuda_headers_dep, dl_dep],
  )
endif
