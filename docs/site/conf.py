"""Sphinx's settings for the site, which `make docs` builds from README.md and docs/*.md."""

import sys
from pathlib import Path

import pytree_nb

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "pytree-nb"
release = pytree_nb.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "navigation", "reference"]

# The source folder is the repository, so a link means the same there and on the site.
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/**/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only: quotes in docstrings are those of Python

default_role = "code"
autodoc_typehints = "none"  # annotations name private types
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_domain_indices = html_use_index = False
html_show_search_summary = False  # a page that is opened from disk may not fetch the others
