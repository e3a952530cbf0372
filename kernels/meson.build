layer_check_dep = declare_dependency(
  link_with: static_library('layer_check', 'check.c', 'tactic.c', dependencies: common_dep),
  dependencies: common_dep,
)

pages_dep = declare_dependency(link_with: static_library('pages', 'pages.c', dependencies: common_dep))

# The back ends that wrap others.
wrappers_dep = declare_dependency(
  link_with: static_library('wrappers',
    'relay.c', 'stage.c',
    'shard/backend.c', 'shard/cut.c', 'shard/exchange.c', 'shard/link.c', 'shard/share.c', 'shard/worker.c',
    dependencies: layer_check_dep,
  ),
  dependencies: [layer_check_dep, pages_dep],
)

subdir('cpu')
subdir('cuda')
