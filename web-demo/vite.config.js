export default {
  // Relative addresses, so that `dist` can be served from any folder.
  base: "./",
  worker: { format: "es" },
  server: { fs: { allow: [".."] } },
};
