subdir('support')
if have_cuda
  subdir('gpusim')
endif
subdir('kernels')
if have_cuda
  subdir('cuda')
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
endif
if have_cuda
  subdir('bundle')
  subdir('gpusim/selftest')
endif
