json_dep = dependency('json-c')

subdir('checkpoint')

inih_dep = dependency('inih')

# What has no need of the event loop, so that the unit tests can link it.
daemon_core_dep = declare_dependency(
  link_with: static_library('daemon_core',
    'config/config.c',
    'config/file.c',
    'config/roster.c',
    'config/settings.c',
    'sched/convoy.c',
    'sched/cost.c',
    'sched/sched.c',
    'telemetry/histogram.c',
    'telemetry/layer_meter.c',
    'telemetry/meter.c',
    'telemetry/routing.c',
    c_args: '-DHAVE_INI_VARIABLES=@0@'.format(cc.has_header_symbol('ini.h', 'ini_max_line').to_int()),
    dependencies: [inih_dep, proto_dep],
  ),
  dependencies: [inih_dep, proto_dep],
)

daemon_needs = [
  checkpoint_dep, cpu_backend_dep, cuda_backend_dep, daemon_core_dep, json_dep, proto_dep, relay_dep,
  dependency('libmicrohttpd'), dependency('libsystemd'), dependency('libuv'),
]
daemon_dep = declare_dependency(
  link_with: static_library('daemon',
    'catalog/catalog.c',
    'catalog/change.c',
    'catalog/devices.c',
    'catalog/fit.c',
    'catalog/load.c',
    'catalog/tuning.c',
    'engine/engine.c',
    'profiler/cache.c',
    'profiler/child.c',
    'profiler/profiler.c',
    'server/accounts.c',
    'server/call.c',
    'server/closer.c',
    'server/command.c',
    'server/connection.c',
    'server/dispatcher.c',
    'server/exporter.c',
    'server/gate.c',
    'server/listener.c',
    'server/memfd.c',
    'server/order.c',
    'server/quota.c',
    'server/request.c',
    'server/resource.c',
    'server/server.c',
    'server/service.c',
    'server/socket_file.c',
    'server/steward.c',
    'server/timer.c',
    'server/topic.c',
    'telemetry/documents.c',
    'telemetry/metrics.c',
    'telemetry/stats.c',
    dependencies: daemon_needs,
  ),
  dependencies: daemon_needs,
)

moed_main = files('main.c')
moed = executable('moed', moed_main, dependencies: daemon_dep, install: true)
