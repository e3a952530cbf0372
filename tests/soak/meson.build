soak = executable('soak', 'healthy.c', 'raw.c', 'soak.c', 'surroundings.c', mailbox_watch,
  dependencies: [json_dep, proto_dep, support_dep],
)

test('soak', soak, args: ['cpu', '5'], env: test_env, depends: [libmoe_cpu, moed, moectl], suite: 'cpu', timeout: 600)
test('soak confined', soak, args: ['--confined', 'cpu', '3'], env: test_env, depends: [libmoe_cpu, moed, moectl], suite: 'cpu',
     timeout: 600)
benchmark('soak confined', soak, args: ['--confined', 'cpu', '600'], env: test_env, depends: [libmoe_cpu, moed, moectl],
          timeout: 1200)
benchmark('soak', soak, args: ['cpu', '600'], env: test_env, depends: [libmoe_cpu, moed, moectl], timeout: 1200)
if have_cuda
  test('soak', soak, args: ['cuda', '3'], env: test_env + gpusim_env, depends: [libmoe_cpu, moed, moectl, gpusim_libs], suite: 'cuda',
       timeout: 600)
endif
