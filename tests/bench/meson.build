foreach name, sources : {'call': [], 'cpu': ['ceilings.c']}
  program = executable(name + '_bench', name + '_bench.c', 'paths.c', 'subject.c', sources,
    c_args: ['-O2', '-ffp-contract=fast'],
    dependencies: [cpu_backend_dep, libmoe_dep, reference_dep, support_dep],
  )
  benchmark(name, program, env: test_env, depends: [libmoe_cpu, moed, moectl], timeout: 900)
endforeach

formats_bench = executable('formats_bench', 'formats_bench.c', 'subject.c',
  dependencies: [libmoe_dep, reference_dep, support_dep],
)
benchmark('formats', formats_bench, env: test_env, depends: [moed, moectl], timeout: 900)

telemetry_bench = executable('telemetry_bench', 'subject.c', 'telemetry_bench.c',
  dependencies: [daemon_core_dep, libmoe_dep, reference_dep, support_dep],
)
benchmark('telemetry', telemetry_bench, env: test_env, depends: [moed, moectl], timeout: 600)

foreach name : ['direct', 'fairness', 'ranks', 'scale', 'sched', 'service']
  benchmark(name, find_program('python3'), args: ['-B', files(name + '_bench.py')], 
            env: test_env + {'PYTHONPATH': meson.project_source_root() / 'tests/e2e'},
            depends: [libmoe_cpu, moed, moectl, mpi_module], timeout: 1200)
endforeach
