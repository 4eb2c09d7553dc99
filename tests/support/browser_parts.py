"""Finding and working the parts of a browser in a Playwright page."""

from playwright.sync_api import expect


def row(browser, row_id):
    return browser.locator(f'.pt-row[data-id="{row_id}"]')


def names(browser):
    return browser.locator(".pt-table .pt-name")


def press(browser, label):
    browser.get_by_role("button", name=label, exact=True).last.click()


def open_leaf(browser, path):
    browser.get_by_label("Search").fill(path)
    expect(names(browser)).to_have_text([path])
    names(browser).click()
    expect(browser.locator(".pt-pane-name")).to_have_text(path)
    expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")


def read_cell(browser, across, down):
    """Point at a fraction of the heatmap, and give the readout."""
    expect(browser.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
    point_at(browser.locator(".pt-heatmap canvas"), across, down)
    return browser.locator(".pt-heatmap .pt-readout")


def point_at(element, across, down):
    box = element.bounding_box()
    element.hover(position={"x": box["width"] * across, "y": box["height"] * down})
