from tutorials.write_options import PAGE, page


def test_the_option_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run python tutorials/write_options.py"
