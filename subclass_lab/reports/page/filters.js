const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const [form, search, subject, area, count] = ["filters", "search", "subject", "area", "count"].map(
  (id) => document.getElementById(id),
);
let picked = null; // the square whose findings are shown

function apply() {
  const words = search.value.trim().toLowerCase();
  const statuses = all("input:checked", form).map((box) => box.value);
  const ofSubject = (node) => !subject.value || node.dataset.subject === subject.value;
  const inArea = (node) => !area.value || node.dataset.check.startsWith(`${area.value}.`);
  const isPicked = (cell) =>
    !picked ||
    (cell.dataset.subject === picked.dataset.subject &&
      cell.dataset.check === picked.parentNode.dataset.check);

  const findings = all(".finding");
  const mentioned = new Set();
  for (const finding of findings) {
    const cells = all("li", finding).filter((cell) => ofSubject(cell) && inArea(cell));
    const isFound = finding.textContent.toLowerCase().includes(words);
    if (isFound) cells.forEach((cell) => mentioned.add(cell.dataset.check));
    finding.hidden = !(isFound && statuses.includes(finding.dataset.status) && cells.some(isPicked));
    if (picked && !finding.hidden) finding.open = true;
  }
  for (const node of all("#map [data-subject]")) {
    node.hidden = !ofSubject(node);
    node.classList.toggle("picked", node === picked);
  }
  for (const row of all("#map tbody tr")) {
    const held = all("td", row).filter(ofSubject).flatMap((td) => td.dataset.statuses.split(" "));
    const isFound = row.dataset.check.includes(words) || mentioned.has(row.dataset.check);
    row.hidden = !(isFound && inArea(row) && held.some((status) => statuses.includes(status)));
  }
  const shown = findings.filter((finding) => !finding.hidden).length;
  const scope = picked ? `, in ${picked.parentNode.dataset.check}` : "";
  count.textContent = shown < findings.length ? `${shown} of ${findings.length} shown${scope}` : "";
}

function startOver() {
  picked = null;
  apply();
}

form.addEventListener("input", startOver);
form.addEventListener("change", startOver);
form.addEventListener("reset", () => setTimeout(startOver));
form.addEventListener("submit", (event) => event.preventDefault());
document.getElementById("map").addEventListener("click", (event) => {
  const square = event.target.closest("button")?.parentNode;
  if (square) {
    picked = square === picked ? null : square;
    apply();
  }
});
apply();
