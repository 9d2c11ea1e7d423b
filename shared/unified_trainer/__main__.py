from unified_trainer.cli import main

main()
