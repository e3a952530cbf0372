harness_needs = [check_dep, checkpoint_dep, json_dep, proto_dep, reference_dep, support_dep]
harness_dep = declare_dependency(
  link_with: static_library('harness', 'harness.c', 'problem.c', 'wire.c', 'wire_mailbox.c', mailbox_watch,
    dependencies: harness_needs,
  ),
  dependencies: harness_needs,
)

e2e = executable('e2e',
  'change_tests.c', 'direct_tests.c', 'ending_tests.c', 'isolation_tests.c', 'lending_tests.c', 'library_tests.c',
  'mailbox_tests.c', 'main.c', 'operation_tests.c', 'protocol_tests.c', 'telemetry_tests.c', 'upload_tests.c',
  have_cuda ? ['cuda_tests.c', 'stream.c'] : [],
  dependencies: [direct_dep, harness_dep, have_cuda ? cuda_driver_dep : []],
)

test('e2e', e2e, args: 'cpu', env: test_env, depends: [libmoe_cpu, moed, moectl], suite: 'cpu', timeout: 600)
if have_cuda
  test('e2e', e2e, args: 'cuda', env: test_env + gpusim_env, depends: [moed, moectl, gpusim_libs], suite: 'cuda',
       timeout: 900)
  foreach name, other : {'the CPU': 'cpu', 'a second GPU': 'cuda:1'}
    test('staging to ' + name, e2e, args: ['cuda', 'rest=' + other], env: test_env + gpusim_env + {'GPUSIM_DEVICES': '2'},
         depends: [moed, moectl, gpusim_libs], suite: ['cuda', other == 'cpu' ? 'slow' : 'slowest'], timeout: 900)
  endforeach

  stream_calls = executable('stream_calls',
    'direct_gpu_tests.c', 'replay_tests.c', 'stream.c', 'stream_failure_tests.c', 'stream_library_tests.c',
    'stream_main.c',
    dependencies: [harness_dep, cuda_driver_dep, hopper_dep],
  )
  stream_options = {'env': test_env + gpusim_env, 'depends': [libmoe_cpu, libmoe_cuda, moed, moectl, gpusim_libs],
                    'timeout': 3600}
  test('stream calls to the CPU', stream_calls, args: ['cpu', '1000'], suite: 'cuda', kwargs: stream_options)
  test('stream calls to a GPU', stream_calls, args: ['cuda', '10'], suite: 'cuda', kwargs: stream_options)
  benchmark('replays on cuda', stream_calls, args: ['cuda', '1000'], kwargs: stream_options)
endif

test('commands', find_program('python3'),
  args: ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', meson.current_source_dir()],
  env: test_env + {'BUILD': meson.project_build_root(), 'SANITIZE': get_option('b_sanitize')},
  depends: [libmoe_cpu, moed, moectl, man_pages, mpi_module, have_cuda ? gpusim_libs : []],
  suite: 'cpu',
  timeout: 900,
)
