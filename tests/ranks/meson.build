shard_suite = executable('shard_suite', 'shard_suite.c', 'threads.c', dependencies: [backend_tests_dep, sharded_dep])

test('shards', shard_suite, args: 'cpu', suite: 'cpu', timeout: 600)
if have_cuda
  test('shards', shard_suite, args: 'cuda', kwargs: on_stand_in + {'suite': ['cuda', 'slowest']})
endif

# MPI leaks by design and is not built with the sanitizers, which cover the same code with threads for ranks.
if mpi_dep.found() and get_option('b_sanitize') == 'none'
  test('mpi', find_program('python3'),
    args: ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', meson.current_source_dir()],
    env: test_env + {'BUILD': meson.project_build_root(), 'PYTHONPATH': meson.project_source_root() / 'tests/e2e'},
    depends: [moed, moectl, mpi_module, have_cuda ? gpusim_libs : []],
    suite: 'cpu',
    timeout: 900,
  )
else
  test('mpi', skip, args: mpi_dep.found() ? 'MPI is not tested under sanitizers' : 'the build has no MPI', suite: 'cpu')
endif
