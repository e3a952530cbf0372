test('compatibility', find_program('python3'),
  args: ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', meson.current_source_dir()],
  env: test_env + {'LIBMOE': libmoe.full_path()},
  depends: [moed, moectl],
  suite: 'cpu',
  timeout: 300,
)
