from haibal_gui.cli import main

main()
