from litlora.cli import main

raise SystemExit(main())
