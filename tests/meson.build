subdir('support')
if have_cuda
  subdir('gpusim')
endif
subdir('kernels')
if have_cuda
  subdir('cuda')
else
  test('cuda', skip, args: 'the build has no CUDA', suite: 'cuda')
endif
subdir('ranks')
subdir('checkpoint')
subdir('unit')
subdir('sim')
subdir('e2e')
subdir('compat')
if get_option('b_sanitize') != 'thread'
  subdir('faults')
endif
subdir('soak')
subdir('conformance')
subdir('bench')
if get_option('torch_python') != ''
  subdir('python')
else
  test('python', skip, args: '-Dtorch_python names no Python', suite: 'python')
endif
if have_cuda
  subdir('bundle')
  subdir('gpusim/selftest')
endif
