fs = import('fs')
ggml_source = meson.project_source_root() / fs.expanduser(get_option('llama_cpp')) / 'ggml'
if not fs.is_file(ggml_source / 'src/ggml-backend-impl.h')
  error('-Dllama_cpp must name the source of llama.cpp, but there is no', ggml_source / 'src/ggml-backend-impl.h')
endif

# ggml's headers do not have its version.
ggml_cmake = fs.read(ggml_source / 'CMakeLists.txt')
ggml_version = []
foreach part : ['MAJOR', 'MINOR', 'PATCH']
  ggml_version += ggml_cmake.split('set(GGML_VERSION_@0@ '.format(part)).get(1, '?)').split(')')[0]
endforeach

ggml_moed_needs = [
  declare_dependency(compile_args: [
    '-isystem', ggml_source / 'include', '-isystem', ggml_source / 'src',
    '-DBUILT_FOR_GGML="@0@"'.format('.'.join(ggml_version)),
  ]),
  common_dep, dl_dep, json_dep, libmoe_dep,
]
ggml_moed_dep = declare_dependency(
  link_with: static_library('ggml_moed',
    'abi.c', 'block.c', 'buffer.c', 'call.c', 'held.c', 'report.c', 'session.c', 'threads.c',
    dependencies: ggml_moed_needs,
  ),
  dependencies: ggml_moed_needs,
)
ggml_moed_entry = files('backend.c')
