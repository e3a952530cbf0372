support_dep = declare_dependency(
  link_with: static_library('support', 'daemon.c', 'synth.c', dependencies: [common_dep, libmoe_dep]),
  dependencies: [common_dep, libmoe_dep],
)

test_env = {'MOED': moed.full_path(), 'MOECTL': moectl.full_path()}

# Stands in for tests that a build leaves out, so that they are counted as skipped. Its argument is the reason.
skip = find_program('skip')

test('skips', find_program('python3'), args: ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', files('test_skips.py')],
     suite: 'cpu', timeout: 120)
