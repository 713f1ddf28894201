"""Write a report as a manuscript for Word."""

from io import BytesIO

from docx import Document

from secondsite.report.page import Page


def manuscript(page: Page) -> bytes:
    document, content = Document(), BytesIO()
    document.add_heading(page.title, 0)
    for paragraph in page.summary:
        document.add_paragraph(paragraph)
    document.save(content)
    return content.getvalue()
