inih_dep = dependency('inih')

# What has no need of the event loop, so that the unit tests can link it.
daemon_core_dep = declare_dependency(
  link_with: static_library('daemon_core',
    'config/config.c',
    'config/file.c',
    'config/settings.c',
    'config/source_list.c',
    'sched/convoy.c',
    'sched/cost.c',
    'sched/path_choice.c',
    'sched/sched.c',
    'telemetry/histogram.c',
    'telemetry/layer_meter.c',
    'telemetry/meter.c',
    'telemetry/routing.c',
    c_args: '-DHAVE_INI_VARIABLES=@0@'.format(cc.has_header_symbol('ini.h', 'ini_max_line').to_int()),
    dependencies: [inih_dep, proto_dep],
  ),
  dependencies: [inih_dep, kernels_dep, proto_dep],
)

module_folder = get_option('libdir') / 'moed'
module_from_bindir = run_command('realpath', '--canonicalize-missing', '--no-symlinks',
  '--relative-to', get_option('prefix') / get_option('bindir'), get_option('prefix') / module_folder, check: true,
).stdout().strip()

# Debian's name for whichever MPI is chosen comes first.
mpi_dep = dependency('mpi-c', 'ompi-c', 'mpich', required: get_option('mpi'), include_type: 'system')
mpi_module = []
if mpi_dep.found()
  mpi_module = shared_module('moed-mpi', 'ranks/module.c',
    name_prefix: '', gnu_symbol_visibility: 'hidden', dependencies: [common_dep, mpi_dep],
    install: true, install_dir: module_folder, install_tag: 'mpi',
  )
endif

# The sharded back end knows MPI only as a struct transport, so tests can link it with threads for ranks.
sharded_dep = declare_dependency(
  link_with: static_library('sharded',
    'ranks/exchange.c', 'ranks/link.c', 'ranks/sharded.c', 'ranks/share.c', 'ranks/worker.c',
    dependencies: kernels_dep,
  ),
  dependencies: kernels_dep,
)

daemon_needs = [
  checkpoint_dep, cpu_backend_dep, cuda_backend_dep, daemon_core_dep, direct_dep, dl_dep, json_dep, proto_dep,
  sharded_dep, dependency('libmicrohttpd'), dependency('libsystemd'), dependency('libuv'),
]
daemon_dep = declare_dependency(
  link_with: static_library('daemon',
    'buffers/memfd.c',
    'buffers/resource.c',
    'catalog/admin_job.c',
    'catalog/admin_queue.c',
    'catalog/catalog.c',
    'catalog/change.c',
    'catalog/devices.c',
    'catalog/fit.c',
    'catalog/load.c',
    'catalog/load_progress.c',
    'catalog/tuning.c',
    'catalog/upload.c',
    'direct/borrower.c',
    'direct/lender.c',
    'direct/loans.c',
    'engine/dispatcher.c',
    'engine/engine.c',
    'engine/executor.c',
    'engine/request.c',
    'engine/request_metrics.c',
    'engine/resolve.c',
    'engine/staging.c',
    'loop/service.c',
    'loop/timeout.c',
    'loop/timer.c',
    'loop/watchdog.c',
    'net/acceptor.c',
    'net/adapters.c',
    'net/admin.c',
    'net/closer.c',
    'net/command.c',
    'net/connection.c',
    'net/exporter.c',
    'net/lend.c',
    'net/listener.c',
    'net/mailbox.c',
    'net/mailbox_command.c',
    'net/mailbox_poller.c',
    'net/net.c',
    'net/opening.c',
    'net/quota.c',
    'net/socket_file.c',
    'net/submit.c',
    'net/topic.c',
    'process.c',
    'profiler/cache.c',
    'profiler/child.c',
    'profiler/profiler.c',
    'ranks/origin.c',
    'ranks/placement.c',
    'ranks/ranks.c',
    'server.c',
    'telemetry/documents.c',
    'telemetry/expert_counts.c',
    'telemetry/metrics.c',
    'telemetry/stats.c',
    c_args: '-DMODULE_FOLDER="@0@"'.format(module_from_bindir),
    dependencies: daemon_needs,
  ),
  dependencies: daemon_needs,
)

moed_main = files('main.c')
moed = executable('moed', moed_main, dependencies: daemon_dep, install: true)
