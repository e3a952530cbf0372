pthreadpool_dep = cc.find_library('pthreadpool', has_headers: 'pthreadpool.h')

# Only a family's own file gets its instruction set; family.c asks the processor before anything in it runs.
cpu_family_flags = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = ['-mavx512f', '-mavx512bw']
  cpu_family_flags += {
    'avx2': avx2, 'avx-vnni': avx2 + '-mavxvnni', 'avx512': avx512, 'avx512-vnni': avx512 + '-mavx512vnni',
  }
elif host_machine.cpu_family() == 'aarch64'
  cpu_family_flags += {'neon': ['-march=armv8.2-a+dotprod'], 'neon-i8mm': ['-march=armv8.2-a+dotprod+i8mm']}
endif

# Plain loops along a row are left to the compiler, which at -O2 takes on only those of a known length.
cpu_flags = ['-ftree-vectorize']

# Unrolled loops take twice as long to compile with their variables' debug information, and minutes with every check.
# ASan sees the accesses that the checks left out would guard.
unrolled_flags = get_option('debug') ? ['-g1'] : []
if get_option('b_sanitize').contains('address')
  unrolled_flags += [
    '-O1', '-fno-sanitize=null,object-size,pointer-overflow', '-fno-sanitize-recover=all',
    '-fno-sanitize-address-use-after-scope',
  ]
  unrolled_flags += get_option('fuzz') ? ['-fno-sanitize=fuzzer-no-link,undefined'] : []
elif get_option('b_sanitize') == 'thread'
  # These loops share nothing but their rows, which the stages around them read and write too.
  unrolled_flags += ['-fno-sanitize=thread']
endif

cpu_families = []
foreach name, flags : cpu_family_flags
  cpu_families += static_library('cpu_' + name, 'isa' / name.underscorify() + '.c',
    c_args: cpu_flags + flags + unrolled_flags,
    dependencies: common_dep,
  )
endforeach
cpu_panels = static_library('cpu_panels', 'panels.c', c_args: cpu_flags + unrolled_flags, dependencies: kernels_dep)

cpu_backend_dep = declare_dependency(
  link_with: static_library('cpu_backend',
    'adapter.c', 'arrays.c', 'backend.c', 'batch.c', 'context.c', 'device.c', 'experts.c', 'family.c', 'fill.c',
    'inputs.c', 'layer.c', 'moves.c', 'pack.c', 'pages.c', 'route.c', 'rows.c', 'select.c', 'team.c',
    c_args: cpu_flags,
    link_with: [cpu_families, cpu_panels],
    dependencies: [kernels_dep, pthreadpool_dep],
  ),
  dependencies: [kernels_dep, pthreadpool_dep],
)
