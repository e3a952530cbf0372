layer_check_dep = declare_dependency(
  link_with: static_library('layer_check', 'check.c', 'tactic.c', dependencies: common_dep),
  dependencies: common_dep,
)

relay_dep = declare_dependency(link_with: static_library('relay', 'relay.c', dependencies: common_dep))

subdir('cpu')
subdir('cuda')
