libmoe_inc = include_directories('include')
libmoe_symbols = meson.current_source_dir() / 'lib/libmoe.sym'

# Tests link this too, to run a mailbox with threads in place of CUDA streams.
mailbox_watch = files('lib/mailbox_watch.c')

libmoe = shared_library('moe',
  'lib/adapter.c',
  'lib/admin.c',
  'lib/buffer.c',
  'lib/call.c',
  'lib/client.c',
  'lib/connect.c',
  'lib/direct.c',
  'lib/direct_setup.c',
  'lib/event.c',
  'lib/lease.c',
  'lib/mailbox.c',
  'lib/mailbox_call.c',
  'lib/model.c',
  'lib/own_pid.c',
  'lib/pump.c',
  'lib/reply.c',
  'lib/request.c',
  'lib/resource.c',
  'lib/rpc.c',
  'lib/topic.c',
  mailbox_watch,
  have_cuda ? ['lib/direct_gpu.c', 'lib/gpu.c', 'lib/stream_link.c', 'lib/stream_probe.c'] : 'lib/no_gpu.c',
  dependencies: [direct_dep, dl_dep, proto_dep, have_cuda ? cuda_driver_dep : []],
  include_directories: libmoe_inc,
  link_args: '-Wl,--version-script=' + libmoe_symbols,
  link_depends: libmoe_symbols,
  version: meson.project_version(),
  install: true,
)
libmoe_dep = declare_dependency(link_with: libmoe, include_directories: libmoe_inc)

# libmoe loads these from its own folder.
libmoe_cpu = shared_module('moe-cpu', 'direct/kernels.c', build_id,
  dependencies: cpu_backend_dep,
  link_args: '-Wl,--exclude-libs,ALL',
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_tag: 'runtime',
)
libmoe_cuda = not have_cuda ? [] : shared_module('moe-cuda', 'direct/gpu_kernels.c', build_id,
  dependencies: cuda_backend_dep,
  link_args: '-Wl,--exclude-libs,ALL',
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_tag: 'runtime',
)

install_headers('include/moe.h')
import('pkgconfig').generate(
  name: 'libmoe',
  description: 'Client library of the moed Mixture-of-Experts daemon',
  libraries: ['-L${libdir}', '-lmoe'],
)

if get_option('llama_cpp') != ''
  subdir('ggml')
  # moectl exec looks for it beside libmoe, in a build folder too.
  ggml_moed = shared_library('ggml-moed', ggml_moed_entry,
    dependencies: ggml_moed_dep,
    link_args: '-Wl,--exclude-libs,ALL',
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_rpath: '$ORIGIN',
  )
endif

subdir('moed-startup')

moectl_sources = files(
  'moectl/bench.c',
  'moectl/change.c',
  'moectl/decode.c',
  'moectl/doctor.c',
  'moectl/doctor_daemon.c',
  'moectl/doctor_findings.c',
  'moectl/doctor_gpu.c',
  'moectl/doctor_socket.c',
  'moectl/document.c',
  'moectl/exec.c',
  'moectl/features.c',
  'moectl/heat_map.c',
  'moectl/inspect.c',
  'moectl/inspect_layers.c',
  'moectl/inspect_plan.c',
  'moectl/main.c',
  'moectl/placement.c',
  'moectl/run.c',
  'moectl/session.c',
  'moectl/status.c',
  'moectl/synth.c',
  'moectl/tables.c',
  'moectl/top.c',
  'moectl/tune.c',
)

moectl = executable('moectl', moectl_sources,
  dependencies: [checkpoint_dep, common_dep, cuda_plan_dep, dependency('ncursesw'), json_dep, libmoe_dep, proto_dep],
  install: true,
  install_rpath: '$ORIGIN/..' / get_option('libdir'),
)

executable('example', 'examples/example.c', dependencies: libmoe_dep)
