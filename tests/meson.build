# A test that takes long, or needs gigabytes, joins the suite 'slow', and then only `scripts/test --all` runs it. One that
# spends that time in kernels, and reaches no host code that the others do not, joins 'slowest' instead. CI runs those
# once, and not again under the sanitizers.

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
subdir('gguf')
subdir('bench')
if get_option('torch_python') != ''
  subdir('python')
else
  test('python', skip, args: '-Dtorch_python names no Python', suite: 'python')
endif
if get_option('llama_cpp') != '' and get_option('llama_bin') != ''
  subdir('llama')
else
  test('llama', skip, args: '-Dllama_cpp and -Dllama_bin name no llama.cpp', suite: ['llama', 'slow'])
endif
subdir('docs')
if have_cuda
  subdir('bundle')
  subdir('gpusim/selftest')
endif
