// The views share one browser.
import "./explore.js";
import "./benchmark.js";
import "./generate.js";
