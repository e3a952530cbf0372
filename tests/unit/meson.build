foreach name : [
  'budget', 'channel', 'config', 'dtype', 'libmoe', 'machine', 'meter', 'nvidia', 'routing', 'sched', 'spin',
  'tactic', 'transpose',
]
  program = executable(name + '_test', name + '_test.c',
    dependencies: [check_dep, daemon_core_dep, layer_check_dep, proto_dep, support_dep],
  )
  test(name, program, suite: 'cpu', timeout: 120)
endforeach
