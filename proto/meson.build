protobuf_dep = dependency('libprotobuf-c')

messages = custom_target('messages',
  input: 'moe.proto',
  output: ['moe.pb-c.c', 'moe.pb-c.h'],
  command: [find_program('protoc-c'), '--c_out=@OUTDIR@', '--proto_path=@CURRENT_SOURCE_DIR@', '@INPUT@'],
)

proto_dep = declare_dependency(
  link_with: static_library('proto', 'channel.c', 'mailbox.c', 'paths.c', 'uuid.c', messages,
    dependencies: [common_dep, protobuf_dep],
  ),
  sources: messages[1],
  dependencies: [common_dep, protobuf_dep],
)

build_id = custom_target('build_id',
  output: 'build_id.h',
  depfile: 'build_id.d',
  command: [
    find_program('python3'), '-B', files('build_id.py'), meson.project_source_root(), host_machine.cpu(),
    '@OUTPUT@', '@DEPFILE@',
  ],
)

# This is what both sides of direct mode need.
direct_dep = declare_dependency(
  link_with: static_library('call_log', 'call_log.c', dependencies: kernels_dep),
  sources: build_id,
  dependencies: kernels_dep,
)
