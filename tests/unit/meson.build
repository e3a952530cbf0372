foreach name : [
  'budget', 'channel', 'config', 'dtype', 'experts_digest', 'libmoe', 'machine', 'meter', 'nvidia', 'path_choice',
  'routing', 'sched', 'spin', 'tactic', 'transpose',
]
  program = executable(name + '_test', name + '_test.c',
    dependencies: [check_dep, daemon_core_dep, kernels_dep, proto_dep, support_dep],
  )
  test(name, program, suite: 'cpu', timeout: 120)
endforeach

header_flags = [
  '-std=gnu11', '-Wall', '-Werror', '-D_GNU_SOURCE', '-DHAVE_CUDA=@0@'.format(have_cuda.to_int()),
  '-I', meson.project_source_root(), '-I', meson.project_source_root() / 'client/include', '-I', meson.project_build_root(),
]
if have_cuda and cuda_root != '/usr'
  header_flags += ['-isystem', cuda_root / 'include']
endif
if get_option('b_sanitize') == 'none' # It runs no code.
  test('headers', find_program('python3'),
    args: ['-B', files('check_headers.py'), meson.project_source_root(), cc.cmd_array(), header_flags],
    depends: [build_id, messages], suite: 'cpu', timeout: 120,
  )
endif
