kernels_dep = declare_dependency(
  link_with: static_library('kernels',
    'backend.c', 'check.c', 'cut.c', 'matrices.c', 'noise.c', 'op.c', 'scratch.c', 'segment.c', 'tactic.c',
    dependencies: common_dep,
  ),
  dependencies: common_dep,
)

subdir('cpu')
subdir('cuda')
