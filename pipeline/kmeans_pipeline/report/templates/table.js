// Lets the reader sort and search the table of clusters.
{
  const body = document.querySelector("#clusters tbody"), rows = [...body.rows];
  const headings = [...document.querySelectorAll("#clusters th")];
  for (const cell of document.querySelectorAll("#clusters td")) cell.dataset.heading = headings[cell.cellIndex].textContent.trim();
  const number = (cell) => ("v" in cell.dataset ? Number(cell.dataset.v) : NaN);
  const order = (a, b) => number(a) - number(b) || a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  headings.forEach((heading, column) =>
    heading.querySelector("button")?.addEventListener("click", () => {
      // The first click sorts sizes and means from the largest, and cluster numbers and names from the first.
      const usual = column && !heading.classList.contains("text") ? "descending" : "ascending";
      const way = heading.ariaSort === usual ? (usual === "ascending" ? "descending" : "ascending") : usual;
      headings.forEach((other) => (other.ariaSort = other === heading ? way : null));
      const sign = way === "ascending" ? 1 : -1;
      body.replaceChildren(...[...rows].sort((a, b) => sign * order(a.cells[column], b.cells[column])));
      body.closest(".scroll").scrollTop = 0;
    }),
  );
  document.getElementById("find").addEventListener("input", ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    const isNumbers = /^(clusters?|[#,\s\d])*\d[,\s]*$/.test(wanted);
    // Words may come in any order. But words such as "very high" stay with the column that follows them.
    const terms = wanted.match(isNumbers ? /\d+/g : /((very|fairly|high|low|higher|lower|label)\s+)*[^\s,]+/g) ?? [];
    const text = (cell) => (cell.matches(".known") ? "label " : "") + cell.textContent.toLowerCase();
    const words = (row) => [...row.querySelectorAll(".words, .branch, .known")].map(text).join(" ");
    // A term must begin where a word does, so that "normal" does not find "abnormal". Nor does "x1" find "x12".
    const pattern = (term) => term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, " ").replace(/^[a-z]/, "(?<![a-z])$&").replace(/\d$/, "$&(?!\\d)");
    const patterns = terms.map((term) => new RegExp(pattern(term)));
    const matches = (row) => (isNumbers ? terms.includes(row.cells[0].dataset.v) : patterns.every((one) => one.test(words(row))));
    rows.forEach((row) => (row.hidden = !matches(row)));
    const count = rows.filter((row) => !row.hidden).length;
    document.getElementById("found").textContent = wanted ? `${count} of the ${rows.length} listed` : "";
  });
}
