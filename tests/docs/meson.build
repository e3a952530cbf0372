docs_pytest = ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider']
docs_env = test_env + {
  'BUILD': meson.project_build_root(),
  'SANITIZE': get_option('b_sanitize'),
  'PYTHONPATH': meson.project_source_root() / 'tests/e2e',
}

test('manual', find_program('python3'), args: docs_pytest + files('test_examples.py', 'test_pages.py'),
     env: docs_env, depends: [libmoe, moectl, moed], suite: 'cpu', timeout: 300)

if get_option('torch_python') != ''
  test('readme', find_program('python3'), args: docs_pytest + files('test_readme_model.py'),
       env: docs_env + {'TORCH_PYTHON': get_option('torch_python')}, depends: [libmoe, moectl, moed],
       suite: ['python', 'slow'], timeout: 900)
endif
