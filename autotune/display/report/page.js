for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.querySelector("script").textContent);
  chart.style.height = `${layout.height}px`;
  Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
}

// A column of figures sorts by their values, the largest first.
// Rows without one stay last, either way.
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const body = header.closest("table").tBodies[0];
    const isFigure = header.classList.contains("figure");
    const descending = header.ariaSort ? header.ariaSort === "ascending" : isFigure;
    const compare = (...rows) => {
      const [one, other] = rows.map((row) => row.cells[header.cellIndex]);
      const sign = descending ? -1 : 1;
      if (!isFigure) {
        return sign * one.textContent.localeCompare(other.textContent, "en", { numeric: true });
      }
      const [a, b] = [one.dataset.order, other.dataset.order];
      return a && b ? sign * (a - b) : !a - !b;
    };
    body.append(...[...body.rows].sort(compare));
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
  });
}
