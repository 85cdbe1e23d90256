def page_html(s): return ""
def notebook_html(s): return ""
