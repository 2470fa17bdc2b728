import { startBenchmark } from "./benchmark/view";
import { byId, say } from "./dom";
import { startExplore } from "./explore/view";
import { startGenerate } from "./generate/view";
import { NO_WEBGPU, Notice } from "./notice";

const VIEWS = ["explore", "benchmark", "generate"];

function showView(): void {
  const current = VIEWS.find((view) => location.hash === `#/${view}`) ?? "explore";
  for (const view of VIEWS) {
    Object.assign(byId(`${view}-tab`), { ariaSelected: String(view === current), tabIndex: view === current ? 0 : -1 });
    byId(view).hidden = view !== current;
  }
}

VIEWS.forEach((view, n) => {
  const tab = byId(`${view}-tab`);
  tab.onclick = () => {
    location.hash = `/${view}`;
    showView();
  };
  tab.onkeydown = (event) => {
    const to = { ArrowLeft: n - 1, ArrowRight: (n + 1) % VIEWS.length, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    byId(`${VIEWS.at(to)}-tab`).focus();
    byId(`${VIEWS.at(to)}-tab`).click();
  };
});
addEventListener("hashchange", showView);
showView();

function describe({ description, vendor, architecture, isFallbackAdapter }: GPUAdapterInfo): string {
  const name = description || `${vendor} ${architecture}`.trim() || "an unnamed GPU";
  return isFallbackAdapter ? `${name} (software, so slow)` : name;
}

const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
say({ adapter: adapter ? `WebGPU on ${describe(adapter.info)}` : "No WebGPU" });
if (!adapter) new Notice("support").show(NO_WEBGPU);
startExplore(Boolean(adapter));
startBenchmark(adapter ? describe(adapter.info) : "");
startGenerate();
for (const button of document.querySelectorAll<HTMLButtonElement>("[data-needs-gpu]")) button.disabled = !adapter;
