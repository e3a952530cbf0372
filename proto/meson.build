protobuf_dep = dependency('libprotobuf-c')

messages = custom_target('messages',
  input: 'moe.proto',
  output: ['moe.pb-c.c', 'moe.pb-c.h'],
  command: [find_program('protoc-c'), '--c_out=@OUTDIR@', '--proto_path=@CURRENT_SOURCE_DIR@', '@INPUT@'],
)

proto_dep = declare_dependency(
  link_with: static_library('proto', 'channel.c', 'paths.c', 'uuid.c', messages,
    dependencies: [common_dep, protobuf_dep],
  ),
  sources: messages[1],
  dependencies: [common_dep, protobuf_dep],
)
